"""The reference check, module by module: each gets its real inputs in a plain CPU copy of the model."""
