"""Results as files: tables, subtitles, plots and HTML pages."""
