<?xml version="1.0" encoding="UTF-8"?>
<!--
  Room for large images in Fast DDS's shared memory, whose default segment of 512 KiB one raw 640x480 frame overflows.
  It is for camera drivers whose frames also go to other programs on the host, such as RViz or `ros2 bag record`.
  The policy node does not need it, since it takes frames over UDP.

    export FASTRTPS_DEFAULT_PROFILES_FILE=/path/to/fastdds.xml    # Humble and Jazzy read only this one
    export FASTDDS_DEFAULT_PROFILES_FILE=/path/to/fastdds.xml     # Kilted reads only this one

  Each process takes 16 MiB of /dev/shm. It adds no network transport, so ROS_LOCALHOST_ONLY still holds.
-->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>dpa_shared_memory</transport_id>
      <type>SHM</type>
      <segment_size>16777216</segment_size>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="dpa_large_images" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>dpa_shared_memory</transport_id>
      </userTransports>
    </rtps>
  </participant>
</profiles>
