"""Skills, libraries, their files, and text search."""
