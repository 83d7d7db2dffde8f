//go:build e2e

package growth

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestOfflineRecoveryWritesNothingWhileNothingChanges(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the kubelet has no offline recovery")
	const pods = 110
	n := newNode(t, testbed.SharedCluster(t), func(c *kubeletconfig.KubeletConfiguration) {
		c.NodeStatusUpdateFrequency.Duration, c.NodeStatusReportFrequency.Duration = time.Second, time.Second
	}, "--offline-recovery")
	names := n.start(pods)
	dir := filepath.Join(n.RootDir, "nodekit/offline")
	// writes returns when each file was last written, once all have the text.
	writes := func(text string, files int) (times map[string]time.Time) {
		testbed.Eventually(t, fmt.Sprintf("%d files with %s", files, text), func(context.Context) error {
			times = map[string]time.Time{}
			entries, err := os.ReadDir(dir)
			found := 0
			for _, entry := range entries {
				content, readErr := os.ReadFile(filepath.Join(dir, entry.Name()))
				info, statErr := entry.Info()
				if err := errors.Join(readErr, statErr); err != nil {
					return err
				}
				times[entry.Name()] = info.ModTime()
				if strings.Contains(string(content), text) {
					found++
				}
			}
			if err == nil && (found != files || len(times) != pods) {
				err = fmt.Errorf("there are %d, of %d", found, len(times))
			}
			return err
		})
		return times
	}
	before := writes(`"running"`, pods)

	// Each pod's status is spoilt and written again, across a restart of the agent and heartbeats.
	n.StopAgent(t)
	for _, name := range names {
		unready := []byte(`{"status": {"conditions": [{"type": "Ready", "status": "False"}]}}`)
		_, err := n.pods.Patch(t.Context(), name, types.StrategicMergePatchType, unready, metav1.PatchOptions{}, "status")
		check.Must(t, err)
	}
	n.StartAgent(t)
	testbed.Eventually(t, "every pod to be Ready again", func(ctx context.Context) error {
		list, err := n.pods.List(ctx, metav1.ListOptions{})
		for i := 0; err == nil && i < len(list.Items); i++ {
			if !testbed.IsReady(&list.Items[i]) {
				err = fmt.Errorf("%s is not", list.Items[i].Name)
			}
		}
		return err
	})
	for range 3 {
		last := n.Object(t).ResourceVersion
		n.Wait(t, "written again", func(node *v1.Node) bool { return node.ResourceVersion != last })
	}

	// A real change shows that the writer is at work, and has had its turn.
	changed, err := n.pods.Patch(t.Context(), names[0], types.MergePatchType, []byte(`{"metadata": {"labels": {"a-real": "change"}}}`), metav1.PatchOptions{})
	check.Must(t, err)
	after := writes("a-real", 1)
	delete(before, string(changed.UID)+".json")
	delete(after, string(changed.UID)+".json")
	check.Equal(t, "when the other files were written", after, before)
}
