//go:build e2e

// Package offline tests --offline-recovery.
package offline

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	v1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	podsapi "k8s.io/kubelet/pkg/apis/pods/v1alpha1"

	"github.com/nodekit/nodekit/podwatch"
	"github.com/nodekit/nodekit/test/binddriver"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { testbed.Main(m) }

const (
	key      = "c2FtcGxlIGtleSBvZiB0aGlydHktdHdvIGJ5dGVzISE="
	password = "open-sesame"
)

// site is a node at the edge. Each run of a pod adds a line to its file in marks.
type site struct {
	*testing.T
	cluster *testbed.Cluster
	node    *testbed.Node
	link    testbed.Link
	marks   string
}

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }

func (s *site) newPod(name, mark, then string) *v1.Pod {
	pod := testbed.NewPod(name, testbed.Shell("main", fmt.Sprintf("echo %s >>/marks/%s; %s", mark, name, then)))
	testbed.MountHostDir(pod, "marks", s.marks)
	return pod
}

func (s *site) runs(pod string) []string {
	content, _ := os.ReadFile(filepath.Join(s.marks, pod))
	return strings.Split(string(content), "\n")[:strings.Count(string(content), "\n")]
}

// webPod uses one of each thing that comes from the API server, and its mark shows them all.
func (s *site) webPod() (pod *v1.Pod, mark string) {
	api, namespace := s.cluster.Client, s.cluster.Namespace(s.T)
	testbed.Create(s, api.CoreV1().Secrets(namespace), &v1.Secret{ObjectMeta: named("login"), StringData: map[string]string{"password": password}})
	testbed.Create(s, api.CoreV1().ConfigMaps(namespace), &v1.ConfigMap{ObjectMeta: named("settings"), Data: map[string]string{"currency": "EUR"}})
	stock := testbed.Create(s, api.CoreV1().Services(namespace), &v1.Service{ObjectMeta: named("stock"), Spec: v1.ServiceSpec{Ports: []v1.ServicePort{{Port: 80}}}})
	testbed.Create(s, api.NodeV1().RuntimeClasses(), &nodev1.RuntimeClass{ObjectMeta: named("other"), Handler: testbed.RuntimeHandler})

	const driverName = "share.nodekit.test"
	testbed.Create(s, api.StorageV1().CSIDrivers(), &storagev1.CSIDriver{ObjectMeta: named(driverName), Spec: storagev1.CSIDriverSpec{AttachRequired: new(false)}})
	driver := binddriver.Start(s, s.node, binddriver.Options{Name: driverName})
	testbed.WriteFile(s, filepath.Join(driver.VolumeDir("share"), "name"), "share")
	// Only the API server's Node has this label.
	_, err := api.CoreV1().Nodes().Patch(s.Context(), s.node.Name, types.MergePatchType, []byte(`{"metadata": {"labels": {"shop": "a"}}}`), metav1.PatchOptions{})
	check.Must(s, err)
	binddriver.Claim(s.T, s.cluster, driverName, "share", func(pv *v1.PersistentVolume) {
		pv.Spec.CSI.NodePublishSecretRef = &v1.SecretReference{Namespace: namespace, Name: "login"}
		inShop := v1.NodeSelectorRequirement{Key: "shop", Operator: v1.NodeSelectorOpExists}
		pv.Spec.NodeAffinity = &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{{MatchExpressions: []v1.NodeSelectorRequirement{inShop}}}}}
	})

	const shown = "$password $STOCK_SERVICE_HOST `cat /settings/currency` `cat /share/name` `test -s /var/run/secrets/*/*/token && echo token`"
	pod = binddriver.Mount(s.newPod("web", shown, testbed.IdleScript), "share")
	pod.Spec.RuntimeClassName = new("other")
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: "settings", VolumeSource: v1.VolumeSource{
		ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: "settings"}},
	}})
	main := &pod.Spec.Containers[0]
	main.VolumeMounts = append(main.VolumeMounts, v1.VolumeMount{Name: "settings", MountPath: "/settings"})
	main.EnvFrom = []v1.EnvFromSource{
		{SecretRef: &v1.SecretEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: "login"}}},
		{SecretRef: &v1.SecretEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: "absent"}, Optional: new(true)}},
	}
	main.ReadinessProbe = &v1.Probe{PeriodSeconds: 1, ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"test", "-s", "/marks/web"}}}}
	return pod, fmt.Sprintf("%s %s EUR share token", password, stock.Spec.ClusterIP)
}

// waitLocally waits until the Pods API has exactly these pods, all Ready.
func (s *site) waitLocally(want ...string) {
	s.Helper()
	conn, err := grpc.NewClient("unix://"+podwatch.SocketPath(s.node.RootDir), grpc.WithTransportCredentials(insecure.NewCredentials()))
	check.Must(s, err)
	defer conn.Close()
	testbed.Eventually(s, "the Pods API to show "+strings.Join(want, ", "), func(ctx context.Context) error {
		list, err := podsapi.NewPodsClient(conn).ListPods(ctx, &podsapi.ListPodsRequest{})
		if err != nil {
			return err
		}
		var got []string
		for _, encoded := range list.Pods {
			pod := new(v1.Pod)
			if err := pod.Unmarshal(encoded); err != nil {
				return err
			}
			if !testbed.IsReady(pod) {
				return fmt.Errorf("%s is %s", pod.Name, testbed.Summary(pod))
			}
			got = append(got, pod.Name)
		}
		if slices.Sort(got); !slices.Equal(got, want) {
			return fmt.Errorf("it has %q", got)
		}
		return nil
	})
}

func TestRebootWithoutTheAPIServer(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet has no offline recovery")
	s := &site{T: t, cluster: testbed.SharedCluster(t), marks: testbed.HostDir(t)}
	keyFile := filepath.Join(t.TempDir(), "key")
	testbed.WriteFile(t, keyFile, key+"\n")
	s.node = s.cluster.AddNode(t, testbed.NodeOptions{Proxy: s.link.Proxy, Flags: []string{"--offline-recovery-key-file=" + keyFile, "--offline-recovery"}})
	node, cacheDir := s.node, filepath.Join(s.node.RootDir, "nodekit/offline")

	spec, mark := s.webPod()
	web := node.CreatePod(t, spec)
	deleted := node.CreatePod(t, s.newPod("deleted", "run", testbed.IdleScript))
	spec = s.newPod("job", "run", "true")
	spec.Spec.RestartPolicy = v1.RestartPolicyOnFailure
	job := node.CreatePod(t, spec)
	spec = s.newPod("private", "run", testbed.IdleScript)
	spec.Annotations = map[string]string{"nodekit.offline-recovery": "false"}
	private := node.CreatePod(t, spec)
	job.WaitPhase(t, v1.PodSucceeded)
	for _, pod := range []*testbed.Pod{web, deleted, private} {
		pod.WaitReady(t)
	}
	testbed.Eventually(t, "every pod's mark", func(context.Context) error {
		if marks, err := os.ReadDir(s.marks); err != nil || len(marks) < 4 {
			return fmt.Errorf("there are %v (%w)", marks, err)
		}
		return nil
	})

	s.link.Cut()
	node.Reboot(t)
	deleted.Delete(t)
	testbed.WriteFile(t, keyFile, strings.ToLower(key))
	check.Contains(t, "the answer to a wrong key", node.FailToStartAgent(t), "can't be decrypted with this key")
	testbed.WriteFile(t, keyFile, "\ufeff"+key+"\r\n")
	node.StartAgent(t)
	s.waitLocally("deleted", "web")
	explanation, err := exec.Command(testbed.AgentBinary(t), "explain", "--root-dir", node.RootDir).Output()
	check.Must(t, err)
	check.Contains(t, "the explanation", string(explanation), "offline recovery")

	_, err = s.cluster.Client.CoreV1().ConfigMaps(web.Namespace).Patch(t.Context(), "settings", types.MergePatchType, []byte(`{"data": {"currency": "CHF"}}`), metav1.PatchOptions{})
	check.Must(t, err)
	s.link.Mend()
	deleted.WaitGone(t)
	for _, pod := range []*testbed.Pod{web, private} {
		pod.WaitContainer(t, "main", "restarted once, and ready", func(s v1.ContainerStatus) bool { return s.RestartCount == 1 && s.Ready })
	}
	web.WaitOutputs(t, "main", testbed.Outputs{"cat /settings/currency": "CHF"})
	check.Equal(t, "the runs of web", s.runs("web"), []string{mark, mark})
	check.Equal(t, "the runs of the job", s.runs("job"), []string{"run"})

	node.StopAgent(t)
	files, err := filepath.Glob(filepath.Join(cacheDir, "*"))
	check.Must(t, err)
	check.Equal(t, "the saved pods", files, []string{filepath.Join(cacheDir, string(web.UID)+".json")})
	node.Flags = node.Flags[:len(node.Flags)-1]
	node.StartAgent(t)
	if _, err := os.Stat(cacheDir); !os.IsNotExist(err) {
		t.Errorf("without the flag, the cache stays (%v)", err)
	}
}
