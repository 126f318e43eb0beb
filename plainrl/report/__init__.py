"""`plainrl report`: groups, statistics, tables and figures."""
