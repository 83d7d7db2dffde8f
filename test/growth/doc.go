// Package growth checks what a pod costs the reference agent, and that it costs no more on a
// crowded node. The agent runs as it is shipped, on the test bed's API server and kernel, but with
// package critest as its runtime, so that a thousand pods fit on a small machine.
//
// The tests count CRI calls and API requests, and are part of "make test". The benchmark measures
// CPU, heap and latency with 110 and with 1,100 pods. Run it with nothing else running:
//
//	make bench-growth
package growth
