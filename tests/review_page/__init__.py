"""A package, so that its browser is closed before other tests start one: a thread can run only one Playwright."""
