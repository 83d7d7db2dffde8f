//go:build e2e

package static

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/source"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const testdata = "../../../pod/source/testdata"

// dryRun returns what the API server would make of a manifest.
func dryRun(t *testing.T, manifest []byte) (*v1.Pod, error) {
	cluster := testbed.SharedCluster(t)
	body, err := yaml.YAMLToJSON(manifest)
	check.Must(t, err)
	pod := &v1.Pod{}
	return pod, cluster.Client.CoreV1().RESTClient().Post().Namespace(cluster.Namespace(t)).Resource("pods").
		Param("dryRun", metav1.DryRunAll).SetHeader("Content-Type", "application/json").Body(body).Do(t.Context()).Into(pod)
}

func TestDefaultsAreTheAPIServers(t *testing.T) {
	t.Parallel()
	pods := store.New(nodekit.SourceFile)
	files, err := source.New("node", pods, source.Options{ManifestPath: filepath.Join(testdata, "valid")})
	check.Must(t, err)
	go func() { _ = files.Run(t.Context()) }() // It fails only on a state file.
	<-pods.AllSynced()

	entries, err := os.ReadDir(filepath.Join(testdata, "valid"))
	check.Must(t, err)
	for _, file := range entries {
		content, err := os.ReadFile(filepath.Join(testdata, "valid", file.Name()))
		check.Must(t, err)
		manifest := strings.Replace(string(content), "\nspec:\n", "\nspec:\n  automountServiceAccountToken: false\n", 1)
		want, err := dryRun(t, []byte(manifest))
		check.Must(t, err)
		var got v1.PodSpec
		for snapshot := range pods.All() {
			if snapshot.Pod.Name == want.Name+"-node" {
				got = snapshot.Pod.Spec
			}
		}
		// These come from admission, or from being static.
		for _, spec := range []*v1.PodSpec{&got, &want.Spec} {
			spec.ServiceAccountName, spec.DeprecatedServiceAccount, spec.AutomountServiceAccountToken = "", "", nil
			spec.NodeName, spec.Tolerations, spec.Priority, spec.PreemptionPolicy = "", nil, nil, nil
		}
		if diff := cmp.Diff(want.Spec, got); diff != "" {
			t.Errorf("%s (-API server +source):\n%s", file.Name(), diff)
		}
	}
}

// The unit tests of pod/source show that it refuses all of these.
func TestRefusalsAreTheAPIServers(t *testing.T) {
	t.Parallel()
	var cases []struct {
		Field           string
		StaticOnly      bool
		Spec, Container map[string]any
	}
	content, err := os.ReadFile(filepath.Join(testdata, "invalid.yaml"))
	check.Must(t, err)
	check.Must(t, yaml.Unmarshal(content, &cases))
	for _, c := range cases {
		container := map[string]any{"name": "main", "image": "app"}
		spec := map[string]any{"containers": []any{container}}
		maps.Copy(container, c.Container)
		maps.Copy(spec, c.Spec)
		manifest, err := json.Marshal(map[string]any{"apiVersion": "v1", "kind": "Pod", "metadata": map[string]any{"name": "p"}, "spec": spec})
		check.Must(t, err)
		_, err = dryRun(t, manifest)
		if refused := apierrors.IsInvalid(err) || apierrors.IsBadRequest(err); c.StaticOnly && err != nil || !c.StaticOnly && !refused {
			t.Errorf("%s: the API server says %v", c.Field, err)
		}
	}
}
