"""Every edit of a graph, by its purpose."""
