"""3DViT-GAT: a vision transformer over grey-matter regions, then graph attention."""
