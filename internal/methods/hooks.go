package methods

import "github.com/nodekit/nodekit"

// OfHooks returns the interfaces that a [nodekit.Hook] may implement.
func OfHooks() []Optional {
	return []Optional{
		Of[nodekit.Proposer](),
		Of[nodekit.NUMAHinter](),
		Of[nodekit.Admitter](),
		Of[nodekit.Preemptor](),
		Of[nodekit.Restorer](),
		Of[nodekit.Preparer](),
		Of[nodekit.PodUpdater](),
		Of[nodekit.SandboxConfigurer](),
		Of[nodekit.ContainerConfigurer](),
		Of[nodekit.CgroupConfigurer](),
		Of[nodekit.BeforeStarter](),
		Of[nodekit.Resizer](),
		Of[nodekit.StatusAmender](),
		Of[nodekit.Releaser](),
		Of[nodekit.Cleaner](),
		Of[nodekit.LeftoverLister](),
	}
}
