package testbed

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit/test/testbed/internal/pki"
)

// kubeletClientUser is who the API server is to nodes.
const kubeletClientUser = "kube-apiserver-kubelet-client"

// newerFeatures are gates that are off in the bed's release of Kubernetes and on in later ones.
var newerFeatures = []string{"ContainerRestartRules", "EnvFiles", "HostnameOverride", "ImageVolume"}

// ClusterOptions configure a control plane. The zero value is etcd and an API server.
type ClusterOptions struct {
	// Controllers adds the scheduler and the controller manager, which also signs certificate requests.
	Controllers bool
	// APIServerFlags follow the bed's own, and so override or add to them.
	APIServerFlags []string
	// ControllerManagerFlags do likewise.
	ControllerManagerFlags []string
}

// Cluster is a control plane, with the Node and RBAC authorizers and NodeRestriction.
type Cluster struct {
	// Client may do anything.
	Client kubernetes.Interface
	// Config is what Client was made from. Copy it before changing it.
	Config *rest.Config
	// Kubeconfig is the path of a file that says the same.
	Kubeconfig string

	name        string
	ip          string
	dir         string
	options     ClusterOptions
	shared      bool
	etcd        *process
	etcdCommand program
	etcdURL     string
	apiServer   *process
	apiCommand  program
	namespaces  sync.Map // TB to the name of its namespace
	nodesByName sync.Map // string to *Node
}

// NewCluster starts a control plane with no nodes. It goes when the test ends.
func NewCluster(t TB, options ClusterOptions) *Cluster {
	t.Helper()
	mustBeInside(t)
	if InGuest() {
		t.Fatalf("testbed: a guest has only the SharedCluster")
	}
	n := nextIndex(t, &clusterCount)
	c := clusterAt(t, fmt.Sprintf("cluster-%d", n), fmt.Sprintf("10.96.%d.1", n))
	c.options = options
	must(t, ip("address add "+c.ip+"/32 dev lo"))

	// Only the key of this pair is used, to sign service account tokens.
	tokenSigner, err := pki.NewCA("service-accounts")
	must(t, err)
	writePair(t, filepath.Join(c.dir, "service-accounts"), tokenSigner)
	writePair(t, filepath.Join(c.dir, "ca"), bed.ca)

	etcdURL := fmt.Sprintf("http://127.1.0.%d:2379", n)
	c.etcdURL = etcdURL
	c.etcdCommand = command(tool(t, "bin/etcd"), "--data-dir="+c.dir+"/etcd", "--unsafe-no-fsync", "--log-level=warn",
		"--listen-client-urls="+etcdURL, "--advertise-client-urls="+etcdURL,
		fmt.Sprintf("--listen-peer-urls=http://127.1.0.%d:2380", n))
	c.etcd = c.etcdCommand.start(t, c.logFile("etcd"))
	t.Cleanup(func() { c.etcd.finish(t) })
	c.apiCommand = c.apiServerCommand(t, etcdURL)
	t.Cleanup(func() { c.apiServer.finish(t) })
	c.StartAPIServer(t)
	c.allowAPIServerIntoNodes(t)
	if options.Controllers {
		c.startControllers(t)
	}
	c.prepareNamespace(t, metav1.NamespaceDefault)
	return c
}

// clusterAt returns an administrator's handle on the API server at an address.
func clusterAt(t TB, name, ip string) *Cluster {
	t.Helper()
	c := &Cluster{name: name, ip: ip, dir: filepath.Join(bed.Dir, name), shared: isShared(t)}
	t.Cleanup(func() { must(t, os.RemoveAll(c.dir)) })
	c.Config = c.ConfigFor(t, "admin", "system:masters")
	c.Kubeconfig = writeKubeconfig(t, filepath.Join(c.dir, "admin.kubeconfig"), c.Config)
	var err error
	c.Client, err = kubernetes.NewForConfig(c.Config)
	must(t, err)
	return c
}

// PIDs returns those of the API server and of etcd.
func (c *Cluster) PIDs() []int { return []int{c.apiServer.cmd.Process.Pid, c.etcd.cmd.Process.Pid} }

func (c *Cluster) apiServerCommand(t TB, etcdURL string) program {
	t.Helper()
	serving, err := bed.ca.Server(c.ip, "127.0.0.1", "kubernetes.default.svc")
	must(t, err)
	servingCert, servingKey := writePair(t, filepath.Join(c.dir, "serving"), serving)
	toNodes, err := bed.ca.Client(kubeletClientUser)
	must(t, err)
	toNodesCert, toNodesKey := writePair(t, filepath.Join(c.dir, "kubelet-client"), toNodes)
	proxyCA, err := pki.NewCA("front-proxy")
	must(t, err)
	proxy, err := proxyCA.Client("front-proxy-client")
	must(t, err)
	proxyCert, proxyKey := writePair(t, filepath.Join(c.dir, "front-proxy-client"), proxy)

	argv := []string{
		tool(t, "bin/kube-apiserver"),
		"--etcd-servers=" + etcdURL,
		"--bind-address=" + c.ip,
		"--advertise-address=" + c.ip,
		"--secure-port=443",
		"--service-cluster-ip-range=" + strings.TrimSuffix(c.ip, "1") + "0/24",
		"--tls-cert-file=" + servingCert,
		"--tls-private-key-file=" + servingKey,
		"--client-ca-file=" + c.dir + "/ca.crt",
		"--authorization-mode=Node,RBAC",
		"--enable-admission-plugins=NodeRestriction",
		"--enable-bootstrap-token-auth",
		"--allow-privileged",
		newerFeaturesFlag(),

		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + c.dir + "/service-accounts.crt",
		"--service-account-signing-key-file=" + c.dir + "/service-accounts.key",

		"--kubelet-certificate-authority=" + c.dir + "/ca.crt",
		"--kubelet-client-certificate=" + toNodesCert,
		"--kubelet-client-key=" + toNodesKey,
		"--kubelet-preferred-address-types=InternalIP",

		"--enable-aggregator-routing",
		"--proxy-client-cert-file=" + proxyCert,
		"--proxy-client-key-file=" + proxyKey,
		"--requestheader-client-ca-file=" + writeFile(t, filepath.Join(c.dir, "front-proxy-ca.crt"), proxyCA.CertPEM),
		"--requestheader-allowed-names=front-proxy-client",
		"--requestheader-username-headers=X-Remote-User",
		"--requestheader-group-headers=X-Remote-Group",
		"--requestheader-extra-headers-prefix=X-Remote-Extra-",
	}
	if !c.options.Controllers {
		// Nothing would remove the not-ready taint that this gives each new node.
		argv = append(argv, "--disable-admission-plugins=TaintNodesByCondition")
	}
	return command(append(argv, c.options.APIServerFlags...)...)
}

func newerFeaturesFlag() string {
	return "--feature-gates=" + strings.Join(newerFeatures, "=true,") + "=true"
}

func (c *Cluster) allowAPIServerIntoNodes(t TB) {
	t.Helper()
	ctx, cancel := patient()
	defer cancel()
	_, err := c.Client.RbacV1().ClusterRoleBindings().Create(ctx, &rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: kubeletClientUser},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "system:kubelet-api-admin"},
		Subjects:   []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: kubeletClientUser}},
	}, metav1.CreateOptions{})
	must(t, err)
}

func (c *Cluster) startControllers(t TB) {
	t.Helper()
	common := []string{"--kubeconfig=" + c.Kubeconfig, "--leader-elect=false", "--secure-port=0", newerFeaturesFlag()}
	c.startDaemon(t, "kube-scheduler", common...)
	c.startDaemon(t, "kube-controller-manager", append(append(common,
		"--root-ca-file="+c.dir+"/ca.crt",
		"--cluster-signing-cert-file="+c.dir+"/ca.crt",
		"--cluster-signing-key-file="+c.dir+"/ca.key",
		"--service-account-private-key-file="+c.dir+"/service-accounts.key",
		"--flex-volume-plugin-dir="+c.dir+"/volume-plugins",
		"--kube-api-qps=200", "--kube-api-burst=400",
	), c.options.ControllerManagerFlags...)...)
}

func (c *Cluster) startDaemon(t TB, name string, flags ...string) {
	t.Helper()
	proc := command(append([]string{tool(t, "bin/"+name)}, flags...)...).start(t, c.logFile(name))
	t.Cleanup(func() { proc.finish(t) })
}

func (c *Cluster) logFile(name string) string { return filepath.Join(bed.LogDir, c.name, name+".log") }

// StartAPIServer starts the API server after [Cluster.StopAPIServer], and waits until it is ready.
func (c *Cluster) StartAPIServer(t TB) {
	t.Helper()
	if c.apiServer.running() {
		t.Fatalf("testbed: the API server of %s is already running", c.name)
	}
	c.apiServer = c.apiCommand.start(t, c.logFile("kube-apiserver"))
	eventually(t, "the API server to be ready", c.apiServer, func(ctx context.Context) error {
		if err := c.Client.CoreV1().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error(); err != nil {
			return err
		}
		// Agents put this Service in every container's environment.
		_, err := c.Client.CoreV1().Services(metav1.NamespaceDefault).Get(ctx, "kubernetes", metav1.GetOptions{})
		return err
	})
}

// StopAPIServer kills the API server. Its data stays in etcd.
func (c *Cluster) StopAPIServer(t TB) {
	t.Helper()
	refuseIfShared(t, c.shared, c.name)
	c.apiServer.stop(t, syscall.SIGKILL)
}

// BackUp copies etcd's data, and returns a function that restores it. Each of the two
// restarts the control plane. After a restore, resource versions have gone back.
func (c *Cluster) BackUp(t TB) (restore func()) {
	t.Helper()
	data, backup := filepath.Join(c.dir, "etcd"), filepath.Join(c.dir, "backup")
	replace := func(to, from string) {
		c.StopAPIServer(t)
		c.etcd.stop(t, syscall.SIGTERM)
		must(t, os.RemoveAll(to))
		must(t, os.CopyFS(to, os.DirFS(from)))
		c.etcd = c.etcdCommand.start(t, c.logFile("etcd"))
		c.StartAPIServer(t)
	}
	replace(backup, data)
	return func() { replace(data, backup) }
}
