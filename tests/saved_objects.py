"""Classes that tests pickle beside weights. Pickle has to be able to import them."""


class History(list):
    pass


class Settings(dict):
    def __getstate__(self):
        return "no", "dict", "at all"
