"""What a job shows its user: the console, the HTML report and the winner as an experiment."""
