"""Ideas as patches on the scripts. docs/recipes.md lists them."""
