"""What is made of an editor's state: forks, comparisons and the script."""
