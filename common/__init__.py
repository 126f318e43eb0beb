"""All that the scripts share: the Atari wrappers and layer initialisation."""
