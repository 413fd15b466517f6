"""Learning to pick a kernel for shapes that nobody measured, and scoring the picks."""
