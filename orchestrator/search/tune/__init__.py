"""A sweep's `tune.Tuner`, in a thread that shares nothing with the controller but two queues."""
