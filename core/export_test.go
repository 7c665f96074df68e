package core

// PanicInBackground has one of c's goroutines panic.
func PanicInBackground(c *Comm) { c.node.tasks.Go(func() { panic("on purpose") }) }
