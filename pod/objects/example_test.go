package objects_test

import (
	"context"
	"fmt"
	"log"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/objects"
)

func Example() {
	client := fake.NewClientset(&v1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "settings"},
		Data:       map[string]string{"colour": "green"},
	})
	cache, err := objects.New(client.CoreV1(), objects.Options{})
	if err != nil {
		log.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() { _ = cache.Run(ctx) }()

	// From PreparePod to CleanUpPod, the cache watches what the pod refers to.
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", UID: "1"},
		Spec: v1.PodSpec{Volumes: []v1.Volume{{Name: "config", VolumeSource: v1.VolumeSource{
			ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: "settings"}},
		}}}},
	}
	if err := cache.PreparePod(ctx, nodekit.PodArgs{Pod: pod}); err != nil {
		log.Fatal(err)
	}
	settings, err := cache.GetConfigMap(ctx, "shop", "settings")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(settings.Data)
	if err := cache.CleanUpPod(ctx, nodekit.EndArgs{UID: pod.UID}); err != nil {
		log.Fatal(err)
	}
	// Output: map[colour:green]
}
