"""Speed, memory and error of fastdil beside its peers. Run `python -m bench --help`."""
