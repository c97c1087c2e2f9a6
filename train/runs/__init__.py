"""Plans a run, and starts, resumes or replaces it in its folder."""
