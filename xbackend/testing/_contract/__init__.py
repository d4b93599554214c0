"""The contract: one module and one class for each hook group, named after it."""
