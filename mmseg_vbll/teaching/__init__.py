"""What `teach` does: a quick Bayesian learner on cached features, its questions, and the page's server."""
