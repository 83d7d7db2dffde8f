//go:build e2e

package main

import (
	"context"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestBesideTheStockKubelet(t *testing.T) {
	node := testbed.NewStandaloneNode(t, testbed.NodeOptions{Stopped: true})
	for _, name := range []string{"victim", "hog"} {
		spinner := testbed.Shell("main", "while :; do :; done")
		spinner.Command = append([]string{"taskset", "-c", "0"}, spinner.Command...)
		node.WriteManifest(t, testbed.NewPod(name, testbed.Sized(spinner, "cpu=500m", "")))
	}
	node.StartKubelet(t)

	row := regexp.MustCompile(`(?m)^default/victim-\S+/main +[\d.]+m?s .* default/hog-\S+$`)
	testbed.Eventually(t, "the victim's row to name the hog", func(ctx context.Context) error {
		var out strings.Builder
		if err := run(ctx, node.Runtime.Endpoint, time.Second, &out, "", true); err != nil {
			t.Fatal(err)
		}
		if !row.MatchString(out.String()) {
			return fmt.Errorf("the table is\n%s", &out)
		}
		t.Logf("\n%s", &out)
		return nil
	})
}
