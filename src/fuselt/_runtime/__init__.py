"""Running a plan: the driver, the libraries' handles, scratch memory and the launches."""
