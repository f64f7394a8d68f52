"""What a job leaves for its user to read: the HTML report and the winner as an experiment."""
