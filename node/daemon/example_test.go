package daemon_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/nodekit/nodekit/node/daemon"
)

func ExampleClaim() {
	ctx := context.Background()
	root, _ := os.MkdirTemp("", "root")
	defer os.RemoveAll(root)

	release, err := daemon.Claim(ctx, root, daemon.ClaimOptions{})
	if err != nil {
		log.Fatal(err)
	}
	defer release()

	_, err = daemon.Claim(ctx, root, daemon.ClaimOptions{})
	fmt.Println(errors.Unwrap(err))
	// Output: another agent is running on it
}

type prober struct{}

func (prober) Run(ctx context.Context) error {
	<-ctx.Done()
	fmt.Println("the prober has stopped")
	return nil
}

type server struct{}

func (server) Run(context.Context) error { return errors.New("the port is taken") }

func ExampleRun() {
	fmt.Println(daemon.Run(context.Background(), []daemon.Part{prober{}, server{}}, daemon.RunOptions{}))
	// Output:
	// the prober has stopped
	// the port is taken
}
