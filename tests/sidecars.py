"""A stand-in for the processes beside a job, for tests whose patches those would not see."""

from concurrent.futures import ThreadPoolExecutor


class InThread:
    def __init__(self):
        self.submit = ThreadPoolExecutor(1).submit

    def take(self, purpose, setup=None):
        return self

    def release(self):
        self.submit(int).result()

    kill = release
