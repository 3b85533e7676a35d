"""B-mode images, figures and quality metrics."""
