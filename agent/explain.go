package agent

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/pflag"

	"github.com/nodekit/nodekit/node/explain"
)

const explainCommand = "explain"

// runExplain prints the answer of the agent that runs on this node.
func runExplain(name, defaultRootDir string, args []string) error {
	flags := pflag.NewFlagSet(name+" "+explainCommand, pflag.ContinueOnError)
	rootDir := flags.String("root-dir", defaultRootDir, "the agent's `directory`")
	format := flags.StringP("output", "o", string(explain.Text), "the `format`: text or json")
	flags.Usage = func() {
		fmt.Fprintf(os.Stderr, "Usage: %s [[namespace/]pod]\nSays why a pod is stuck, or lists the node's troubles and stuck pods.\n", flags.Name())
		flags.PrintDefaults()
	}
	if err := flags.Parse(args); errors.Is(err, pflag.ErrHelp) {
		return nil
	} else if err != nil {
		return err
	}
	if flags.NArg() > 1 {
		return fmt.Errorf("%s takes one pod, but was given %q", explainCommand, flags.Args())
	}
	answer, err := explain.Ask(context.Background(), explain.SocketPath(*rootDir), flags.Arg(0), explain.Format(*format))
	fmt.Print(answer)
	return err
}
