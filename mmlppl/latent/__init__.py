"""Every regression as one latent Gaussian model: its posterior, scores, predictions and point estimates."""
