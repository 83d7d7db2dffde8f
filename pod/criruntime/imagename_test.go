package criruntime

import (
	"cmp"
	"strings"
	"testing"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
)

func TestImageName(t *testing.T) {
	id := "sha256:" + strings.Repeat("1", 64)
	digest := "@sha256:" + strings.Repeat("2", 64)
	for name, c := range map[string]struct {
		runtime                    string
		recorded, listed, reported string
		want                       string
	}{
		"the only tag":           {recorded: "web", reported: "docker.io/library/web:latest", want: "docker.io/library/web:latest"},
		"another tag":            {recorded: "web", reported: "docker.io/library/web:1", want: "docker.io/library/web:latest"},
		"another registry":       {recorded: "web:1", reported: "a.test/web:1", want: "docker.io/library/web:1"},
		"a tag that has moved":   {recorded: "a.test/web:1", reported: id, want: "a.test/web:1"},
		"a digest":               {recorded: "a.test/web" + digest, reported: id, want: "a.test/web" + digest},
		"a tag and a digest":     {recorded: "a.test/web:2" + digest, reported: "a.test/web:1", want: "a.test/web:2" + digest},
		"an ID":                  {recorded: id, reported: "a.test/web:1", want: id},
		"a name that is invalid": {recorded: "WEB", reported: "a.test/web:1", want: "a.test/web:1"},

		"a runtime that searches":    {runtime: "cri-o", recorded: "web", reported: "a.test/web:latest", want: "a.test/web:latest"},
		"a runtime with short names": {runtime: "docker", recorded: "web:1", reported: "web:1", want: "web:1"},

		"a kubelet's, by another tag": {listed: "a.test/web:2", reported: "a.test/web:1", want: "a.test/web:2"},
		"a kubelet's, by digest":      {listed: "a.test/web" + digest, reported: id, want: id},
		"a kubelet's, with no record": {reported: "a.test/web:1", want: "a.test/web:1"},
	} {
		instance := &nodekit.ContainerState{ID: nodekit.ContainerID{Runtime: cmp.Or(c.runtime, "containerd")}, Image: c.listed}
		status := &runtimeapi.ContainerStatus{
			Image:       &runtimeapi.ImageSpec{Image: c.reported},
			Annotations: map[string]string{imageAnnotation: c.recorded},
		}
		if got := imageName(instance, status); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
