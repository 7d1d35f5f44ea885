"""Reports on datasets, runs and evaluations, as HTML pages and as text for a terminal."""
