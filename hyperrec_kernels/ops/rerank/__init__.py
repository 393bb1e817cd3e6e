"""Re-ranking by item neighbours."""
