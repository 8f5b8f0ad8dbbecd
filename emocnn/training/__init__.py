"""From labeled clips to a calibrated network."""
