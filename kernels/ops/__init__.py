"""The ops. Each is an OpType, with a function that traces it and a struct in one of the headers here."""
