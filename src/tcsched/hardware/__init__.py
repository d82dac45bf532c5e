"""Records of what a machine has, and of what things cost there."""
