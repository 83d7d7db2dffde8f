package offline

import (
	"context"
	"encoding/base64"
	"fmt"
	"maps"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	resourcev1 "k8s.io/api/resource/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	nodeclient "k8s.io/client-go/kubernetes/typed/node/v1"
	resourceclient "k8s.io/client-go/kubernetes/typed/resource/v1"
	storageclient "k8s.io/client-go/kubernetes/typed/storage/v1"
	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/apicall"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed/check"
)

var byName = metav1.ListOptions{FieldSelector: "metadata.name=settings"}

func TestRequestsFromBeforeTheRecallAreAnsweredWithIt(t *testing.T) {
	for name, fault := range map[string]responder{
		"refused": refuse, "swallowed": swallow, "bad gateway": proxyAnswer(http.StatusBadGateway, "text/plain", "no upstream"),
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(r *rig) {
				pod := newPod("till")
				r.runOnline(pod)
				r.setFault(fault)
				check.Must(r, r.tryStart())
				began := time.Now()
				check.Equal(r, "the currency", r.currency(), "EUR")

				_, err := r.client.ConfigMaps(namespace).Get(r.Context(), "absent", metav1.GetOptions{})
				check.Equal(r, "the optional ConfigMap is absent", apicall.IsAbsent(err), true)
				token, err := r.token(pod)
				check.Must(r, err)
				check.Equal(r, "the token", token.Status.Token, "first")
				check.Equal(r, "the wait", time.Since(began), defaultPatience)
			})
		})
	}
}

func TestRecallLastsUntilTheFirstList(t *testing.T) {
	withRig(t, func(r *rig) {
		var woken []types.UID
		r.opts.Wake = func(uid types.UID) { woken = append(woken, uid) }
		till, gone := newPod("till"), newPod("gone")
		r.runOnline(till, gone)
		check.Equal(r, "the recalled pods", r.rebootOffline(), []string{"gone", "till"})
		check.Equal(r, "the restart count", r.pods.Get("till").Pod.Status.ContainerStatuses[0].RestartCount, 3)
		check.Equal(r, "troubles", len(r.cache.Troubles()), 1)
		check.Equal(r, "the pull may be skipped", r.cache.MaySkipPull(till, "till:latest"), true)
		check.Equal(r, "another pull may be skipped", r.cache.MaySkipPull(till, "other:latest"), false)

		list, err := r.client.ConfigMaps(namespace).List(r.Context(), byName)
		check.Must(r, err)
		check.Equal(r, "the listed currency", list.Items[0].Data["currency"], "EUR")
		watcher, err := r.client.ConfigMaps(namespace).Watch(r.Context(), metav1.ListOptions{FieldSelector: byName.FieldSelector, ResourceVersion: list.ResourceVersion})
		check.Must(r, err)
		defer watcher.Stop()
		select {
		case <-r.pods.MayCleanUp(nodekit.SourceAPI):
			r.Fatal("the cache's word lets pods be cleaned up")
		case event := <-watcher.ResultChan():
			r.Fatalf("the watch gave %v", event)
		case <-time.After(24 * time.Hour):
		}

		r.setFault(nil)
		r.set("configmaps", &v1.ConfigMapList{ListMeta: metav1.ListMeta{ResourceVersion: "9"}, Items: []v1.ConfigMap{*settings("CHF")}})
		newcomer := newPod("newcomer")
		r.sync(till, newcomer)
		check.Equal(r, "the watch has expired", apierrors.IsResourceExpired(apierrors.FromObject((<-watcher.ResultChan()).Object)), true)
		check.Equal(r, "the deleted pod is removed", r.pods.Get("gone").Removed, true)
		check.Equal(r, "files", slices.Sorted(maps.Keys(r.files())), []string{"till.json"})
		check.Equal(r, "troubles", len(r.cache.Troubles()), 0)
		check.Equal(r, "the pull may be skipped", r.cache.MaySkipPull(till, "till:latest"), false)
		check.Equal(r, "the wanted pod is woken", slices.Contains(woken, "till"), true)

		isHeld := func() bool { return r.cache.ConfigureSandbox(r.Context(), nodekit.SandboxArgs{Pod: newcomer}) != nil }
		check.Equal(r, "a new pod waits while its ConfigMap is the saved one", isHeld(), true)
		_, err = r.client.ConfigMaps(namespace).List(r.Context(), byName)
		check.Must(r, err)
		check.Equal(r, "it waits after a new list", isHeld(), false)
	})
}

func TestReachableServerIsAskedFirst(t *testing.T) {
	withRig(t, func(r *rig) {
		till := newPod("till")
		r.runOnline(till, newPod("gone"))
		r.set("settings", settings("CHF"))
		check.Must(r, r.tryStart())
		check.Equal(r, "the currency", r.currency(), "CHF")
		time.Sleep(slowListWait)
		r.sync(till)
		settle()
		check.Equal(r, "the deleted pod in the store", r.pods.Get("gone"), nil)
		check.Equal(r, "files", slices.Sorted(maps.Keys(r.files())), []string{"till.json"})

		r.certificates(till, "old")
		r.setFault(refuse)
		check.Equal(r, "the currency after one failure", r.currency(), "")
		check.Equal(r, "the pull may be skipped then", r.cache.MaySkipPull(till, "till:latest"), false)
		time.Sleep(defaultPatience)
		check.Equal(r, "the pull may be skipped in an outage", r.cache.MaySkipPull(till, "till:latest"), true)
		check.Equal(r, "the certificates in an outage", r.certificates(till, ""), "old anchors, old key, old chain")
		check.Equal(r, "the currency in an outage", r.currency(), "CHF")
	})
}

func TestSourceThatKnowsNothingOfRecallStillWins(t *testing.T) {
	withRig(t, func(r *rig) {
		r.runOnline(newPod("gone"))
		r.rebootOffline()
		r.pods.MarkSynced(nodekit.SourceAPI)
		synctest.Wait()
		check.Equal(r, "removed", r.pods.Get("gone").Removed, true)
	})
}

func TestFileGoesAtOnce(t *testing.T) {
	put := func(edit func(*v1.Pod)) func(*rig) {
		return func(r *rig) {
			pod := newPod("till")
			edit(pod)
			r.pods.Put(nodekit.SourceAPI, pod)
		}
	}
	end := func(phase v1.PodPhase, reason string) func(*rig) {
		return func(r *rig) { r.pods.SetStatus("till", &v1.PodStatus{Phase: phase, Reason: reason}) }
	}
	for name, happen := range map[string]func(*rig){
		"removed":          func(r *rig) { r.pods.Remove("till") },
		"being deleted":    put(func(pod *v1.Pod) { pod.DeletionTimestamp = new(metav1.Now()) }),
		"failed by others": put(func(pod *v1.Pod) { pod.Status.Phase = v1.PodFailed }),
		"opted out":        put(func(pod *v1.Pod) { pod.Annotations = map[string]string{Annotation: "false"} }),
		"opted out, sic":   put(func(pod *v1.Pod) { pod.Annotations = map[string]string{Annotation: "No"} }),
		"finished":         end(v1.PodSucceeded, ""),
		"evicted":          end(v1.PodFailed, "Evicted"),
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(r *rig) {
				r.runOnline(newPod("till"))
				r.set("settings", settings("CHF"))
				r.currency() // The writer is now in its pause.
				synctest.Wait()
				check.Contains(r, "the file", r.files()["till.json"], "CHF")
				happen(r)
				synctest.Wait()
				check.Equal(r, "files", r.files(), map[string]string{})

				r.pods.Forget("till")
				settle()
				check.Equal(r, "what is remembered", len(r.cache.entries)+len(r.cache.users)+len(r.cache.touched), 0)
			})
		})
	}
}

func TestPodOptsInAgain(t *testing.T) {
	withRig(t, func(r *rig) {
		pod := newPod("till")
		pod.Annotations = map[string]string{Annotation: "false"}
		r.runOnline(pod)
		check.Equal(r, "files", r.files(), map[string]string{})
		r.pods.Put(nodekit.SourceAPI, newPod("till"))
		settle()
		check.Equal(r, "the recalled pods", r.rebootOffline(), []string{"till"})
		check.Equal(r, "the currency", r.currency(), "EUR")
	})
}

func TestPodIsSavedBeforeItStartsWithWhatOthersHaveRead(t *testing.T) {
	withRig(t, func(r *rig) {
		r.runOnline(newPod("old"))
		r.pods.Remove("old")
		pod := newPod("new")
		r.pods.Put(nodekit.SourceAPI, pod)
		r.pods.Forget("old")
		settle()
		check.Equal(r, "files before admission", r.files(), map[string]string{})
		check.Must(r, r.cache.BeforeContainerStart(r.Context(), nodekit.StartArgs{Pod: pod, Container: &pod.Spec.Containers[0]}))
		check.Contains(r, "the file", r.files()["new.json"], "EUR")
		check.Contains(r, "the file", r.files()["new.json"], "startTime")
	})
}

func jwt(lasts time.Duration) *authenticationv1.TokenRequest {
	payload := base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, `{"exp": %d}`, time.Now().Add(lasts).Unix()))
	return &authenticationv1.TokenRequest{Status: authenticationv1.TokenRequestStatus{
		Token: "header." + payload + ".signature", ExpirationTimestamp: metav1.NewTime(time.Now().Add(time.Hour)),
	}}
}

func service(namespace, name, ip string) *v1.Service {
	return &v1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Spec: v1.ServiceSpec{ClusterIP: ip}}
}

// listServices reads them in two pages, as a reflector would.
func (r *rig) listServices() {
	r.Helper()
	r.set("services", &v1.ServiceList{
		ListMeta: metav1.ListMeta{ResourceVersion: "7", Continue: "-more"},
		Items:    []v1.Service{*service("default", "kubernetes", "10.0.0.1"), *service("default", "other", "10.0.0.2")},
	})
	r.set("services-more", &v1.ServiceList{ListMeta: metav1.ListMeta{ResourceVersion: "7"}, Items: []v1.Service{*service(namespace, "stock", "10.0.0.3")}})
	for _, page := range []string{"", "-more"} {
		_, err := r.client.Services("").List(r.Context(), metav1.ListOptions{FieldSelector: "spec.clusterIP!=None", Continue: page})
		check.Must(r, err)
	}
}

func TestWritesFollowOnlyChanges(t *testing.T) {
	withRig(t, func(r *rig) {
		disk := new(countingCipher)
		r.opts.Cipher = disk
		r.set("token", jwt(365*24*time.Hour))
		pod := newPod("till")
		r.runOnline(pod)
		r.listServices()
		sendSettings, stopSettings := r.follow(r.client.ConfigMaps(namespace).Watch, byName.FieldSelector)
		sendNode, stopNode := r.follow(r.client.Nodes().Watch, "metadata.name="+nodeName)
		sendService, stopServices := r.follow(r.client.Services("").Watch, "")
		node := &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: nodeName}}
		sendNode(watch.Added, node)
		expect := func(what string, writes int) {
			r.Helper()
			settle()
			check.Equal(r, "writes after "+what, disk.take(), writes)
		}
		settle()
		disk.take()

		status := running()
		status.ContainerStatuses[0].Ready, status.Conditions = false, []v1.PodCondition{{Type: v1.PodReady, Status: v1.ConditionFalse}}
		r.pods.SetStatus(pod.UID, status)
		echo := newPod("till")
		echo.ResourceVersion, echo.Status = "8", *status
		r.pods.Put(nodekit.SourceAPI, echo)
		expect("a change of readiness", 0)

		annotated := settings("EUR")
		annotated.ResourceVersion, annotated.Annotations = "9", map[string]string{"leader": "a"}
		sendSettings(watch.Modified, annotated)
		expect("an annotation of the ConfigMap", 0)
		node.ResourceVersion, node.Status.Conditions = "10", []v1.NodeCondition{{Type: v1.NodeReady, LastHeartbeatTime: metav1.Now()}}
		sendNode(watch.Modified, node)
		expect("a heartbeat", 0)
		sendService(watch.Added, service("elsewhere", "web", "10.0.0.4"))
		expect("a Service of another namespace", 0)
		r.set("token", jwt(365*24*time.Hour))
		_, err := r.token(pod)
		check.Must(r, err)
		expect("the renewal of a token that is good for a year", 0)
		time.Sleep(maxTokenLag)
		r.set("token", jwt(365*24*time.Hour))
		_, err = r.token(pod)
		check.Must(r, err)
		expect("its renewal a week later", 1)

		node.Labels = map[string]string{"zone": "a"}
		sendNode(watch.Modified, node)
		expect("a label of the Node", 1)
		status = running()
		status.ContainerStatuses[0].RestartCount++
		r.pods.SetStatus(pod.UID, status)
		expect("a restart", 1)
		for i := range 40 {
			sendSettings(watch.Modified, settings(fmt.Sprint(i)))
			time.Sleep(240 * time.Millisecond)
		}
		expect("ten seconds of churn", 11)
		for i := range 40 {
			sendService(watch.Modified, service(namespace, "stock", fmt.Sprint("10.0.1.", i)))
			time.Sleep(240 * time.Millisecond)
		}
		expect("ten seconds of a Service's churn", 2)

		stopSettings()
		stopNode()
		stopServices()
		r.rebootOffline()
		r.pods.SetStatus(pod.UID, status)
		check.Equal(r, "the currency", r.currency(), "39")
		expect("a restart of the agent", 0)
	})
}

func TestShortTokenIsSavedAtEachRenewal(t *testing.T) {
	withRig(t, func(r *rig) {
		pod := newPod("till")
		r.set("token", jwt(time.Hour))
		r.runOnline(pod)
		renewed := jwt(time.Hour)
		r.set("token", renewed)
		_, err := r.token(pod)
		check.Must(r, err)

		time.Sleep(48 * time.Hour)
		r.rebootOffline()
		token, err := r.token(pod)
		check.Must(r, err)
		check.Equal(r, "the token", token.Status.Token, renewed.Status.Token)
		check.Equal(r, "its life", *token.Spec.ExpirationSeconds, replayedTokenSeconds)
		if _, err := r.token(newPod("stranger")); err == nil {
			r.Error("another pod got the token")
		}
	})
}

func TestOutageBringsNoOlderTokenBack(t *testing.T) {
	withRig(t, func(r *rig) {
		pod := newPod("till")
		r.set("token", jwt(365*24*time.Hour))
		r.runOnline(pod)
		r.set("token", jwt(365*24*time.Hour))
		r.runOnline(pod)

		r.setFault(refuse)
		r.currency()
		time.Sleep(defaultPatience)
		if token, err := r.token(pod); err == nil {
			r.Errorf("the pod's token is replaced by %q", token.Status.Token)
		}
	})
}

func TestProxysAnswersAreNotSaved(t *testing.T) {
	withRig(t, func(r *rig) {
		r.runOnline(newPod("till"))
		before := r.files()
		for _, fault := range []responder{
			proxyAnswer(http.StatusOK, "application/json", "{}"),
			proxyAnswer(http.StatusOK, "application/json", `{"kind": "ConfigMapList", "apiVersion": "v1"}`),
			proxyAnswer(http.StatusOK, "application/json", `{"kind": "PodList", "apiVersion": "v1", "metadata": {"resourceVersion": "7"}}`),
			proxyAnswer(http.StatusNotFound, "text/plain", "no route"),
			proxyAnswer(http.StatusNotFound, "application/json", `{"kind": "Status", "apiVersion": "v1", "status": "Failure", "reason": "NotFound", "code": 404}`),
		} {
			r.setFault(fault)
			r.currency()
			_, _ = r.client.ConfigMaps(namespace).List(r.Context(), byName)
		}
		settle()
		check.Equal(r, "files", r.files(), before)
	})
}

func TestClustersObjectsAreRecalled(t *testing.T) {
	withRig(t, func(r *rig) {
		var recalled *v1.Node
		r.opts.RecallNode = func(node *v1.Node) { recalled = node }
		node := &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: nodeName, Labels: map[string]string{"zone": "a"}}, Spec: v1.NodeSpec{PodCIDRs: []string{"10.1.0.0/24"}}}
		r.set(nodeName, node)
		r.set("gvisor", &nodev1.RuntimeClass{ObjectMeta: metav1.ObjectMeta{Name: "gvisor"}, Handler: "runsc"})
		// Nobody reads it, as when a running pod is adopted.
		r.set("till-gpu", &resourcev1.ResourceClaim{ObjectMeta: named("till-gpu"), Status: resourcev1.ResourceClaimStatus{Allocation: &resourcev1.AllocationResult{}}})
		pod := newPod("till")
		pod.Spec.RuntimeClassName = new("gvisor")
		pod.Status.ResourceClaimStatuses = []v1.PodResourceClaimStatus{{Name: "gpu", ResourceClaimName: new("till-gpu")}}
		r.runOnline(pod)
		r.listServices()
		_, err := r.client.Nodes().Get(r.Context(), nodeName, metav1.GetOptions{})
		check.Must(r, err)
		_, err = nodeclient.NewForConfigOrDie(r.cache.Config()).RuntimeClasses().Get(r.Context(), "gvisor", metav1.GetOptions{})
		check.Must(r, err)

		r.rebootOffline()
		check.Equal(r, "the Node", recalled, node)
		if _, err := r.client.Nodes().Get(r.Context(), nodeName, metav1.GetOptions{}); err == nil {
			r.Error("the saved Node passes for the API server's")
		}
		list, err := r.client.Services("").List(r.Context(), metav1.ListOptions{FieldSelector: "spec.clusterIP!=None"})
		check.Must(r, err)
		slices.SortFunc(list.Items, func(a, b v1.Service) int { return strings.Compare(a.Name, b.Name) })
		check.Equal(r, "Services", list.Items, []v1.Service{*service("default", "kubernetes", "10.0.0.1"), *service(namespace, "stock", "10.0.0.3")})
		class, err := nodeclient.NewForConfigOrDie(r.cache.Config()).RuntimeClasses().Get(r.Context(), "gvisor", metav1.GetOptions{})
		check.Must(r, err)
		check.Equal(r, "the handler", class.Handler, "runsc")
		check.Equal(r, "the pod's claims", r.pods.Get("till").Pod.Status.ResourceClaimStatuses, pod.Status.ResourceClaimStatuses)
		claim, err := resourceclient.NewForConfigOrDie(r.cache.Config()).ResourceClaims(namespace).Get(r.Context(), "till-gpu", metav1.GetOptions{})
		check.Must(r, err)
		check.Equal(r, "the claim is allocated", claim.Status.Allocation != nil, true)
	})
}

func podWithClaim(name string) *v1.Pod {
	pod := newPod(name)
	pod.Spec.Volumes = []v1.Volume{{Name: "data", VolumeSource: v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}}}}
	return pod
}

// readVolume reads what a pod of podWithClaim needs.
func (r *rig) readVolume() error {
	if _, err := r.client.PersistentVolumeClaims(namespace).Get(r.Context(), "data", metav1.GetOptions{}); err != nil {
		return err
	}
	if _, err := r.client.PersistentVolumes().Get(r.Context(), "disk", metav1.GetOptions{}); err != nil {
		return err
	}
	_, err := storageclient.NewForConfigOrDie(r.cache.Config()).CSIDrivers().List(r.Context(), metav1.ListOptions{})
	return err
}

func (r *rig) setVolume(source v1.PersistentVolumeSource) {
	r.set("data", &v1.PersistentVolumeClaim{ObjectMeta: named("data"), Spec: v1.PersistentVolumeClaimSpec{VolumeName: "disk"}})
	r.set("disk", &v1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "disk"}, Spec: v1.PersistentVolumeSpec{PersistentVolumeSource: source}})
	r.set("csidrivers", &storagev1.CSIDriverList{ListMeta: metav1.ListMeta{ResourceVersion: "7"}, Items: []storagev1.CSIDriver{
		{ObjectMeta: metav1.ObjectMeta{Name: "share"}, Spec: storagev1.CSIDriverSpec{AttachRequired: new(false)}},
		{ObjectMeta: metav1.ObjectMeta{Name: "san"}, Spec: storagev1.CSIDriverSpec{AttachRequired: new(true)}},
	}})
}

func TestOnlyAttachedVolumesWait(t *testing.T) {
	csi := func(driver string) v1.PersistentVolumeSource {
		return v1.PersistentVolumeSource{CSI: &v1.CSIPersistentVolumeSource{Driver: driver}}
	}
	for name, test := range map[string]struct {
		source v1.PersistentVolumeSource
		waits  bool
	}{
		"local":                   {v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{}}, false},
		"nfs":                     {v1.PersistentVolumeSource{NFS: &v1.NFSVolumeSource{}}, false},
		"driver that does not":    {csi("share"), false},
		"driver that attaches":    {csi("san"), true},
		"driver that doesn't say": {csi("unknown"), true},
		"iscsi":                   {v1.PersistentVolumeSource{ISCSI: &v1.ISCSIPersistentVolumeSource{}}, true},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(r *rig) {
				pod := podWithClaim("till")
				r.setVolume(test.source)
				r.runOnline(pod)
				check.Must(r, r.readVolume())
				waits := func() bool { return r.cache.PreparePod(r.Context(), nodekit.PodArgs{Pod: pod}) != nil }
				check.Equal(r, "it waits before the reboot", waits(), false)
				r.rebootOffline()
				check.Equal(r, "it waits", waits(), test.waits)
				r.sync(pod)
				check.Equal(r, "it waits once it is listed", waits(), false)
			})
		})
	}
}

func TestClaimOfAPodThatHasGoneIsNotItsSuccessors(t *testing.T) {
	withRig(t, func(r *rig) {
		r.setVolume(v1.PersistentVolumeSource{CSI: &v1.CSIPersistentVolumeSource{Driver: "share"}})
		r.runOnline(podWithClaim("old"))
		check.Must(r, r.readVolume())
		hasClaim := func() bool {
			_, err := r.client.PersistentVolumeClaims(namespace).Get(r.Context(), "data", metav1.GetOptions{})
			return err == nil
		}
		r.rebootOffline()
		check.Equal(r, "the old pod has its claim", hasClaim(), true)

		r.sync(podWithClaim("new"))
		r.pods.SetStatus("new", running())
		for range 2 {
			check.Equal(r, "the new pod is given it", hasClaim(), false)
			settle()
		}
		check.Equal(r, "the recalled pods", r.rebootOffline(), []string{"new"})
		check.Equal(r, "it was saved for the new pod", hasClaim(), false)
	})
}

// signer gives its text as every key, chain and bundle, or fails if that is empty.
type signer string

func (s signer) TrustAnchors(context.Context, *v1.Pod, *v1.ClusterTrustBundleProjection) ([]byte, error) {
	if s == "" {
		return nil, errRefused
	}
	return []byte(s + " anchors"), nil
}

func (s signer) Credentials(context.Context, *v1.Pod, *v1.Volume, int) (key, chain []byte, err error) {
	if s == "" {
		return nil, nil, errRefused
	}
	return []byte(s + " key"), []byte(s + " chain"), nil
}

func (signer) OnChange(func(types.UID)) {}
func (signer) Forget(types.UID)         {}

func (r *rig) certificates(pod *v1.Pod, live signer) string {
	provider := r.cache.Certificates(live)
	anchors, _ := provider.TrustAnchors(r.Context(), pod, &v1.ClusterTrustBundleProjection{Name: new("roots")})
	key, chain, _ := provider.Credentials(r.Context(), pod, &v1.Volume{Name: "identity"}, 0)
	return fmt.Sprintf("%s, %s, %s", anchors, key, chain)
}

func TestCertificatesAreRecalled(t *testing.T) {
	withRig(t, func(r *rig) {
		pod := newPod("till")
		r.runOnline(pod)
		r.certificates(pod, "old")
		r.rebootOffline()
		var told []types.UID
		r.cache.Certificates(signer("")).OnChange(func(uid types.UID) { told = append(told, uid) })
		check.Equal(r, "offline", r.certificates(pod, ""), "old anchors, old key, old chain")
		r.sync(pod)
		check.Equal(r, "the pods whose files are to be refreshed", told, []types.UID{"till"})
		check.Equal(r, "online", r.certificates(pod, "new"), "new anchors, new key, new chain")
	})
}

func TestDiskThatFailsHoldsUpNoPod(t *testing.T) {
	withRig(t, func(r *rig) {
		obstacle := r.path(".till.json.new")
		check.Must(r, os.MkdirAll(obstacle, 0o700))
		r.runOnline(newPod("till"), newPod("other"))
		check.Equal(r, "troubles", len(r.cache.Troubles()), 1)
		check.Must(r, os.Remove(obstacle))
		settle()
		check.Equal(r, "troubles", len(r.cache.Troubles()), 0)
		check.Equal(r, "files", slices.Sorted(maps.Keys(r.files())), []string{"other.json", "till.json"})
	})
}

func TestFileThatCannotBeErasedDelaysNoOther(t *testing.T) {
	withRig(t, func(r *rig) {
		r.runOnline(newPod("stuck"), newPod("till"))
		check.Must(r, os.MkdirAll(r.path(".stuck.json.new/obstacle"), 0o700))
		r.pods.Remove("stuck")
		settle()
		r.pods.Remove("till")
		synctest.Wait()
		check.Equal(r, "the other file is there", exists(r.path("till.json")), false)
	})
}

// hangingCipher seals nothing until it is closed.
type hangingCipher chan struct{}

func (c hangingCipher) Seal(plaintext []byte) ([]byte, error) {
	<-c
	return plaintext, nil
}

func (hangingCipher) Open(sealed []byte) ([]byte, error) { return sealed, nil }

func TestWriteThatHangsHoldsUpNoPod(t *testing.T) {
	withRig(t, func(r *rig) {
		disk := make(hangingCipher)
		r.opts.Cipher = disk
		r.runOnline(newPod("till"), newPod("gone"))
		check.Equal(r, "troubles", len(r.cache.Troubles()), 1)
		r.pods.Remove("gone")
		err := r.cache.CleanUpPod(r.Context(), nodekit.EndArgs{UID: "gone"})
		check.Equal(r, "the clean-up fails while the file may yet appear", err != nil, true)

		close(disk)
		settle()
		check.Equal(r, "troubles", len(r.cache.Troubles()), 0)
		check.Equal(r, "files", slices.Sorted(maps.Keys(r.files())), []string{"till.json"})
	})
}

func TestWriteThatHangsDelaysNoOtherErasureForLong(t *testing.T) {
	withRig(t, func(r *rig) {
		r.opts.Cipher = new(countingCipher)
		r.runOnline(newPod("saved"))
		disk := make(hangingCipher)
		defer close(disk)
		r.opts.Cipher = disk
		r.runOnline(newPod("saved"), newPod("hung"))
		check.Equal(r, "the file is there at first", exists(r.path("saved.json")), true)
		r.pods.Remove("hung")
		synctest.Wait()
		r.pods.Remove("saved")
		settle()
		check.Equal(r, "the file is there", exists(r.path("saved.json")), false)
	})
}

func TestStopSavesAListThatHasJustChanged(t *testing.T) {
	withRig(t, func(r *rig) {
		r.runOnline(newPod("till"))
		r.listServices()
		send, stop := r.follow(r.client.Services("").Watch, "")
		for _, ip := range []string{"10.0.1.1", "10.0.1.2"} {
			send(watch.Modified, service(namespace, "stock", ip))
			time.Sleep(2 * writePause)
		}
		stop()
		r.stop()
		check.Contains(r, "the file", r.files()["till.json"], "10.0.1.2")
	})
}

// Its checkpoint goes next, and after that only the file's absence keeps it from running again.
func TestOrphanIsErasedByItsCleanUp(t *testing.T) {
	withRig(t, func(r *rig) {
		r.runOnline(newPod("job"))
		r.stop()
		pods := store.New()
		cache, err := New(nodeName, pods, new(rest.Config), r.opts)
		check.Must(r, err)
		check.Must(r, cache.Load(r.Context()))
		pods.MarkSynced(nodekit.SourceAPI)
		check.Must(r, cache.CleanUpPod(r.Context(), nodekit.EndArgs{UID: "job"}))
		check.Equal(r, "files", r.files(), map[string]string{})
	})
}
