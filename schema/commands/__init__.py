"""Parts that the `collector` and `analysis` commands share."""
