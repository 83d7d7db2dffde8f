package downward

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestField(t *testing.T) {
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Name: "web", Namespace: "shop", UID: "1",
			Labels: map[string]string{"b": "2", "a.b/c": "1"}, Annotations: map[string]string{"note": "x\"\nadded=\"line"},
		},
		Spec: v1.PodSpec{NodeName: "node", ServiceAccountName: "robot"},
	}
	for path, want := range map[string]string{
		"metadata.name": "web", "metadata.namespace": "shop", "metadata.uid": "1", "spec.nodeName": "node", "spec.serviceAccountName": "robot",
		"metadata.labels": "a.b/c=\"1\"\nb=\"2\"", "metadata.labels['a.b/c']": "1", "metadata.labels['absent']": "",
		"metadata.annotations": `note="x\"\nadded=\"line"`, "metadata.annotations['note']": pod.Annotations["note"],
	} {
		if got, err := Field(pod, path); got != want || err != nil {
			t.Errorf("Field(%q) = %q, %v; want %q", path, got, err, want)
		}
	}
	for _, path := range []string{"", "status.phase", "metadata.labels['", "metadata.labels[']", "metadata.name['a']"} {
		if got, err := Field(pod, path); err == nil {
			t.Errorf("Field(%q) = %q, want an error", path, got)
		}
	}
}

func TestResource(t *testing.T) {
	q := resource.MustParse
	pod := &v1.Pod{Spec: v1.PodSpec{
		Resources:      &v1.ResourceRequirements{Limits: v1.ResourceList{"memory": q("1Gi")}},
		InitContainers: []v1.Container{{Name: "bare"}},
		Containers: []v1.Container{{Name: "main", Resources: v1.ResourceRequirements{
			Requests: v1.ResourceList{"cpu": q("250m")},
			Limits:   v1.ResourceList{"cpu": q("1001m"), "memory": q("1025Ki"), "hugepages-2Mi": q("4Mi")},
		}}},
	}}
	allocatable := v1.ResourceList{"cpu": q("4"), "memory": q("8Gi"), "hugepages-2Mi": q("1Gi")}
	for _, c := range []struct{ container, resource, divisor, want string }{
		{"", "requests.cpu", "1m", "250"},
		{"", "limits.cpu", "0", "2"},
		{"", "limits.memory", "1Mi", "2"},
		{"", "limits.hugepages-2Mi", "1Mi", "4"},
		{"", "requests.memory", "1", "0"},
		{"bare", "limits.cpu", "1", "4"},
		{"bare", "limits.memory", "1Mi", "1024"},
		{"bare", "limits.hugepages-2Mi", "1", "0"},
		{"absent", "limits.cpu", "1", ""},
		{"", "limits.example.com/gpu", "1", ""},
		{"", "cpu", "1", ""},
	} {
		selector := &v1.ResourceFieldSelector{ContainerName: c.container, Resource: c.resource, Divisor: q(c.divisor)}
		if got, err := Resource(pod, &pod.Spec.Containers[0], selector, allocatable); got != c.want || (err != nil) != (c.want == "") {
			t.Errorf("%+v: got %q, %v", c, got, err)
		}
	}
}
