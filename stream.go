package nodekit

import "io"

// StreamRequest asks for an interactive session with a pod, as kubectl exec, attach
// and port-forward do.
type StreamRequest struct {
	Pod PodRef
	// Container is a name. It is empty for port-forward.
	Container string
	// Command is for exec.
	Command []string
	// These say which of a process's streams the client wants. A terminal has no Stderr.
	Stdin, Stdout, Stderr, TTY bool
	// Ports are for port-forward. Only plain WebSocket names them ahead.
	Ports []int32
}

// Streams connect a command to a client. Those that it does not want are nil.
type Streams struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// TTY asks for a terminal. Resize then has its size, at first and after each change.
	TTY    bool
	Resize <-chan TerminalSize
}

// TerminalSize is in characters.
type TerminalSize struct {
	Width, Height uint16
}
