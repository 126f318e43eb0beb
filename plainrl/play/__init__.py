"""A saved policy: loaded, scored, watched or exported."""
