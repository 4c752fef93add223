"""A run's folder: its images' outputs, scores, audit, panels and page. Start with `folder.RunFolder`."""
