"""One file for each public function that the command line mirrors."""
