"""The evidence from draws: bridge sampling, its proposals, and the search for modes."""
