<?xml version="1.0"?>
<package format="3">
  <name>controller_manager_msgs</name>
  <version>0.0.0</version>
  <description>The few interfaces of controller_manager_msgs that our tests need, where there is no ROS install.</description>
  <maintainer email="maintainers@dpa-ros.example">dpa_ros maintainers</maintainer>
  <license>MIT</license>
  <member_of_group>rosidl_interface_packages</member_of_group>
  <export>
    <build_type>ament_cmake</build_type>
  </export>
</package>
