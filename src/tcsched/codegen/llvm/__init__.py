"""Statements to LLVM IR."""
