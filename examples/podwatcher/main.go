// Command podwatcher shows a live table of the pods on this node. It asks the
// node's agent, so it works while the API server is down. Run it as root.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"syscall"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/podwatch"
)

const clearScreen = "\x1b[H\x1b[2J"

func main() {
	socket := flag.String("socket", podwatch.SocketPath("/var/lib/kubelet"), "path of the agent's Pods API socket")
	once := flag.Bool("once", false, "print the table once and exit")
	flag.Parse()
	if flag.NArg() > 0 {
		fmt.Fprintf(os.Stderr, "podwatcher: unexpected argument %q\n", flag.Arg(0))
		os.Exit(2)
	}

	separator := "\n"
	if info, err := os.Stdout.Stat(); err == nil && info.Mode()&fs.ModeCharDevice != 0 {
		separator = clearScreen
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := watch(ctx, *socket, os.Stdout, separator, *once); err != nil {
		fmt.Fprintln(os.Stderr, "podwatcher:", err)
		os.Exit(1)
	}
}

// watch writes the separator and the table, each time that the table changes.
func watch(ctx context.Context, socket string, out io.Writer, separator string, once bool) error {
	pods := map[types.UID]*v1.Pod{}
	synced, shown := false, ""
	for event, err := range podwatch.Follow(ctx, socket) {
		switch event.Type {
		case podwatch.Added, podwatch.Modified:
			pods[event.Pod.UID] = event.Pod
		case podwatch.Deleted:
			delete(pods, event.Pod.UID)
		case podwatch.Synced:
			synced = true
		}

		var screen string
		switch {
		case err != nil && once:
			return err
		case err != nil:
			synced, screen = false, fmt.Sprintf("%sOut of date, retrying: %v\n", table(pods), err)
		case !synced:
			continue
		case once:
			_, err := io.WriteString(out, table(pods))
			return err
		default:
			screen = table(pods)
		}
		if screen != shown {
			shown = screen
			if _, err := io.WriteString(out, separator+screen); err != nil {
				return err
			}
		}
	}
	return nil
}
