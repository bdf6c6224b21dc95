"""From a crop and a class name to distinct, finished captions."""
