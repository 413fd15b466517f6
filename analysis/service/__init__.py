"""The read-only HTTP service: live pages and the JSON API. It needs the `serve` extra."""
