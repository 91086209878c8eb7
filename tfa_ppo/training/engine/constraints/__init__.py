"""Training under constraints: per-step costs, Lagrange multipliers, and their combination."""
