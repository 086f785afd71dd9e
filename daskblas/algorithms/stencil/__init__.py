"""Many steps of a stencil, on tiles with deep halos."""
