"""The protocols that every model family implements: model, problem, solution and prediction."""
