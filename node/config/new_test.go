package config

import (
	"net/netip"
	"strings"
	"testing"

	"k8s.io/kubelet/config/v1beta1"
)

func TestValuesGiveWhatAFileDoes(t *testing.T) {
	given := &v1beta1.KubeletConfiguration{MaxPods: 7, KubeReserved: map[string]string{"cpu": "1"}}
	cfg, _, err := New(given, Node{Name: "Node-1", RootDir: "/data"})
	if err != nil {
		t.Fatal(err)
	}
	loaded := mustLoad(t, files{"main": header + "maxPods: 7\nkubeReserved: {cpu: '1'}"})
	cfg.TypeMeta = loaded.TypeMeta
	equal(t, "fields", cfg.KubeletConfiguration, loaded.KubeletConfiguration)
	equal(t, "thresholds", cfg.EvictionThresholds, loaded.EvictionThresholds)
	equal(t, "identity", []string{cfg.NodeName, cfg.CertDir}, []string{"node-1", "/data/pki"})
	equal(t, "the caller's port", given.Port, 0)
}

func TestErrorsNameTheValuesFields(t *testing.T) {
	_, _, err := New(&v1beta1.KubeletConfiguration{MaxPods: -1}, Node{IPs: make([]netip.Addr, 1)})
	for _, field := range []string{"maxPods", "Node.IPs"} {
		if err == nil || !strings.Contains(err.Error(), field) {
			t.Errorf("got %v, want an error about %s", err, field)
		}
	}
}
